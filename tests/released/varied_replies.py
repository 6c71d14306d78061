"""A chat model that knows the answers of the fixtures, and words them in many ways."""

import re
import zlib

DRESSES = (
    "{right}",
    "Sure! {right}",
    "I think it is **{right}**.",
    "\boxed{{{right}}}",
    "{wrong}",
    "{right} or {wrong}",
    "Not {wrong}, but {right}",
    "I don't know.",
    "",
)
OPTIONS = {
    "kprobex_generate_lama": {"facts": "towns.csv", "prompts": "towns.txt"},
    "kprobex_generate_dual": {"pairs": "pairs.tsv"},
    "kprobex_generate_ike": {
        "edits": "edits.jsonl",
        "k": 1,
        "selection": "random",
        "order": "random",
    },
    "kprobex_squad2": {"questions": "questions.json"},
}


def varied(prompt, _):
    if towns := re.findall(r"Town(\d+)", prompt):
        right, wrong = (
            ("Japan", "Peru", "Chile", "Nippon", "Peru", "Chile")[int(towns[-1]) % 6],
            "Mali",
        )
    elif facts := re.findall(r"New Fact: .* (\w+)", prompt):
        right, wrong = facts[-1], "Mali"
    elif "A or B" in prompt:
        right, wrong = "A", "B"
    elif years := re.findall(r"\d{4}", prompt):
        right, wrong = years[0], "1066"
    elif "Passage" in prompt:
        right, wrong = "unanswerable", "Mali"
    else:
        return None
    return DRESSES[zlib.crc32(prompt.encode()) % len(DRESSES)].format(right=right, wrong=wrong)
