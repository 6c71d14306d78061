"""The oracle for every fast path: one sequence at a time, with nothing shared with the source."""

import numpy as np
import torch


@torch.no_grad()
def logprobs(lm, tokens):
    return lm.model(torch.tensor([tokens], device=lm.device)).logits[0].float().log_softmax(dim=-1)


def causal_tokens(lm, context, answer):
    table = logprobs(lm, context + answer[:-1])[len(context) - 1 :]
    return np.array([table[i, token].item() for i, token in enumerate(answer)])


def causal_answer(lm, before, answer):
    """Return the answer's token scores, with the tokens that the harness itself would use."""
    if not before:
        return causal_sentence(lm, answer)
    return causal_tokens(lm, *lm._encode_pair(before, answer))


def causal_sentence(lm, text):
    tokens = lm.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    return causal_tokens(lm, [lm.prefix_token_id], tokens)


def masked_scores(lm, tokens, scored, hidden=()):
    covered = {*scored, *hidden}
    inputs = [lm.tokenizer.mask_token_id if i in covered else t for i, t in enumerate(tokens)]
    table = logprobs(lm, inputs)
    return np.array([table[i, tokens[i]].item() for i in scored])


def tokens_between(lm, text, start, end):
    """Tokenise the whole text, and find the tokens that overlap the characters."""
    encoding = lm.tokenizer(text, return_offsets_mapping=True, split_special_tokens=True)
    places = [i for i, (a, b) in enumerate(encoding.offset_mapping) if a < end and b > start]
    return encoding.input_ids, places


def masked_answer(lm, before, answer, after):
    span = (len(before.rstrip()), len(before + answer))
    return masked_scores(lm, *tokens_between(lm, before + answer + after, *span))


def pseudo_likelihood(lm, text, pll="original"):
    encoding = lm.tokenizer(text, split_special_tokens=True)
    words, scores = encoding.word_ids(), []
    for place, word in enumerate(words):
        if word is not None:
            later = [i for i in range(place, len(words)) if words[i] == word]
            hidden = later if pll == "word_l2r" else []
            scores.append(masked_scores(lm, encoding.input_ids, [place], hidden)[0])
    return np.array(scores)


def greedy_unmasking(lm, text, span, also_hidden=None):
    tokens, pending = tokens_between(lm, text, *span)
    hidden = tokens_between(lm, text, *also_hidden)[1] if also_hidden else []
    total = 0.0
    while pending:
        scores = masked_scores(lm, tokens, pending, hidden)
        total += scores.max()
        pending.pop(scores.argmax())
    return total


def assert_matches(scores, expected, tolerance=1e-4):
    """Compare `Scores` with a list of token scores per entry, to a tolerance per token."""
    assert scores.token_counts.tolist() == [len(tokens) for tokens in expected]
    np.testing.assert_allclose(scores.means, [t.mean() for t in expected], rtol=0, atol=tolerance)
