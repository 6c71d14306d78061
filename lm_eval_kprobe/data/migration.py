"""Keeps an old release's runs apart from today's, where that release misread the file.

The file's hash is the same in both, so today's signature adds a mark to it. Stored runs are
migrated in `results.migration`, which `Inputs.hashes` cannot import from this lower layer.
"""

import re

from lm_eval_kprobe.data.columns import plain
from lm_eval_kprobe.data.parsing import ReadLog

_MISREAD_BY_FIRST_RELEASE = {
    "multiline_cells",  # it took each line for a row
    "quoted_prompts",  # it kept a spreadsheet's quotes
    "fact_details",  # it ignored a fact's own sentence, wrong answers and aliases
    "objects_in_other_splits",  # it took those for errors under acc_filtered
    "unspaced_text",  # it put a space before each answer, and took a run of letters for one word
    "reread",  # a plugin says so, through `sign_as_reread`
}


def reading_marks(role: str, read: ReadLog) -> list[str]:
    """Return a tag to mix into a file's hash if an old release parsed it wrongly, else []."""
    columns = [plain(name) for name in read.columns]
    if role == "choices":  # it read two columns, and wrong2 to wrong5
        missed_columns = sum(not re.fullmatch("wrong_?[2-5]", name) for name in columns) > 2
    else:
        missed_columns = role in ("edits", "training_edits") and "queries" in columns
    return ["reading 2"] if missed_columns or read.features & _MISREAD_BY_FIRST_RELEASE else []
