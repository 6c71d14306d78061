"""Gives a sequence-to-sequence model back the output layer that the harness took from it."""

from lm_eval.models.huggingface import HFLM

from lm_eval_kprobe.common import KprobeError, log


def restore_output_layer(lm: HFLM) -> None:
    """Undo the harness's `tie_weights()`, after which Flan-T5 and T5 1.1 write nonsense.

    transformers 5 marks every T5 as tied, and unties it on loading if the checkpoint differs.
    """
    head, embeddings = lm.model.get_output_embeddings(), lm.model.get_input_embeddings()
    untied = lm.model.get_expanded_tied_weights_keys().keys() - lm.model.all_tied_weights_keys
    if "lm_head.weight" not in untied or head.weight is not embeddings.weight:
        return
    if not isinstance(lm.pretrained, str):
        raise KprobeError(
            "The harness has replaced this model's output layer by its embeddings. Load the model "
            "again, and set model.config.tie_word_embeddings = False before you pass it."
        )
    log.warning("The harness replaced the output layer of %s. Reading it again.", lm.pretrained)
    saved = lm.AUTO_MODEL_CLASS.from_pretrained(
        lm.pretrained, revision=lm.revision, dtype=head.weight.dtype
    )
    head.weight = saved.get_output_embeddings().to(head.weight.device).weight
