"""Try an editor's options on records of CounterFact's pool, never on its test cases.

python benchmarks/editor_sweep.py COUNTERFACT_FILE rome layer 2 4 6
"""

import argparse
import json
import tempfile
from pathlib import Path

from lm_eval_kprobe import evaluate, load_model

FIRST_POOL_ID = 2000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("edits", type=Path)
    parser.add_argument("editor", choices=["ft", "ft_l", "rome"])
    parser.add_argument("option")
    parser.add_argument("values", nargs="+", type=json.loads)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--records", type=int, default=20)
    arguments = parser.parse_args()
    records = json.loads(arguments.edits.read_text())
    model = load_model(arguments.model, dtype="float32")
    with tempfile.TemporaryDirectory() as folder:
        pool = Path(folder) / "pool.json"
        pool.write_text(json.dumps([r for r in records if r["case_id"] >= FIRST_POOL_ID]))

        def show(label, task, options):
            result = evaluate(
                model, task, limit=arguments.records, options=options | {"edits": pool}
            )
            values = (result.metrics[name].value for name in ("score", "es", "ps", "ns"))
            print("|", label, "|", " | ".join(f"{value:.2f}" for value in values), "|", flush=True)

        print("| | score | es | ps | ns |")
        show("unedited", "kprobe_counterfact_base", {})
        for value in arguments.values:
            label = f"{arguments.editor}, {arguments.option} {value}"
            show(label, f"kprobex_counterfact_{arguments.editor}", {arguments.option: value})


if __name__ == "__main__":
    main()
