# IKE on a sample of KnowEdit's edits. The cases share their demonstrations, which are then cheap.
include: ../_probe_yaml
task: kprobex_core_editing
probe: knowedit_selectivity
setup: {part: wiki_counterfact, sample: 320}
options: {editor: ike, k: 8, selection: shared, order: random}
metadata: {version: 1}
