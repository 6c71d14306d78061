# A plain task of the harness, which uses nothing of this plugin. workloads.py writes its data.
task: five_shot
dataset_path: json
dataset_kwargs: {data_files: {test: DATA_FILE}}
test_split: test
fewshot_split: test
num_fewshot: 5
output_type: multiple_choice
doc_to_text: start
doc_to_choice: endings
doc_to_target: label
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
