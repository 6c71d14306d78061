"""Prefix trees of token sequences: cuts them into rows, and checks that a model can run those."""

import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import reduce
from itertools import count, pairwise
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from lm_eval_kprobe.common import first_line
from lm_eval_kprobe.models.answers import AnswerTokens, ScoreRequest
from lm_eval_kprobe.models.local.forward import ANY_ROW, Readout, Row, takes_positions
from lm_eval_kprobe.models.local.network import Network
from lm_eval_kprobe.models.queries import Ints
from lm_eval_kprobe.models.tokens import TextEncoder, Tokens, shared_length

_ROOT = -1
# Attention costs the square of a row's length, so short rows are best unless they repeat much.
_PREFERRED_ROW_TOKENS = 256
_ROW_TOKENS_PER_REPEATED_TOKEN = 8
_USUAL_REPEATS = 0.03
# A shorter row would need a pass of its own, and that reads all the weights again.
_SHORTEST_ROW = 64
# Fewer saved tokens do not pay for the copies of the state, nor for the passes that it adds.
_LEAST_SAVING = 16

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_WINDOW_SETTINGS = ("sliding_window", "window_size", "attention_chunk_size")
# Mean gap per token. Rounding stays well below these; a leak between branches is far above.
_TOLERANCE = {torch.float16: 0.05, torch.bfloat16: 0.2}
_FULL_PRECISION_TOLERANCE = 5e-3
_REJECTIONS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_CHECK_TOKENS = 16
_CHECK_TEXTS = (
    "The river that flows through the old town froze over last winter.",
    "The river that we crossed by boat was wider than the map had shown.",
    "The baker sold seven loaves of bread before the sun came up.",
    "Nobody knew why the lights went out in the middle of the play.",
)


class Cut(NamedTuple):
    """The nodes of a prefix tree that make one row."""

    nodes: list[int]
    parent: int | None = None
    """The number of the row that it continues."""
    is_packed: bool = False


class PrefixTree:
    """Holds each distinct prefix of the requests once, as a node."""

    def __init__(self, requests: Sequence[ScoreRequest]) -> None:
        self._tokens: list[int] = []
        self._depths: list[int] = []
        self._children: dict[int, dict[int, int]] = {_ROOT: {}}
        self._last_context: Tokens = ()
        self._last_path = [_ROOT]
        # Each answer token is read off the node that precedes it.
        self._read_nodes = np.concatenate([self._insert(request) for request in requests])
        targets = [request.targets for request in requests]
        self._targets, self._request_sizes = np.concatenate(targets), list(map(len, targets))
        self.longest_path = max(self._depths) + 1

    def read(self, network: Network, rows_of_nodes: Iterable[Cut]) -> list[Readout]:
        """Score the requests, by running the model on the tree laid out as these input rows."""
        cuts = list(rows_of_nodes)
        row_of = np.empty(len(self._tokens), dtype=np.intp)
        column_of = np.empty_like(row_of)
        for number, (nodes, *_) in enumerate(cuts):
            row_of[nodes], column_of[nodes] = number, np.arange(len(nodes))

        order = np.argsort(row_of[self._read_nodes], kind="stable")
        read_nodes, targets = self._read_nodes[order], self._targets[order]
        bounds = np.searchsorted(row_of[read_nodes], np.arange(len(cuts) + 1)).tolist()
        rows = [
            Row(
                tokens=[self._tokens[node] for node in nodes],
                columns=column_of[read_nodes[start:end]],
                targets=targets[start:end],
                depths=[self._depths[node] for node in nodes] if packed else None,
                parent=parent,
            )
            for (nodes, parent, packed), (start, end) in zip(cuts, pairwise(bounds), strict=True)
        ]
        in_row_order = Readout.join(network.read(rows))
        return in_row_order.take(np.argsort(order)).split(self._request_sizes)

    def _insert(self, request: ScoreRequest) -> Ints:
        """Add a request's tokens to the tree, and return the node that predicts each target."""
        shared, path = shared_length(self._last_context, request.context), self._last_path
        del path[shared + 1 :]
        for token in request.context[shared:]:
            path.append(self._find_or_add_child(path[-1], token))
        self._last_context = request.context
        stems, asked = request.answers.stems[0], request.stems
        if isinstance(request.places, slice):
            nodes = [path[-1]]
            for earlier, token in stems:
                nodes.append(self._find_or_add_child(nodes[earlier], token))
            return np.array(nodes)[asked]
        node_of = np.full(len(stems) + 1, path[-1])
        for stem in np.bincount(asked).nonzero()[0].tolist():
            node_of[stem] = reduce(
                self._find_or_add_child, request.answers.stem_tokens[stem], path[-1]
            )
        return node_of[asked]

    def _find_or_add_child(self, parent: int, token: int) -> int:
        node = self._children[parent].setdefault(token, len(self._tokens))
        if node == len(self._tokens):
            self._tokens.append(token)
            self._depths.append(0 if parent == _ROOT else self._depths[parent] + 1)
            self._children[node] = {}
        return node

    def forks(self, least_saving: int = _LEAST_SAVING) -> set[int]:
        """Return the branching nodes where a KV cache saves at least `least_saving` tokens."""
        unbranched = [1] * len(self._tokens)  # the tokens since the last node that branches
        for node in range(len(self._tokens)):
            if len(children := self._children[node].values()) == 1:
                unbranched[next(iter(children))] += unbranched[node]
        forks, rows_through = set(), [1] * len(self._tokens)
        for node in reversed(range(len(self._tokens))):
            children = self._children[node].values()
            rows = sum(rows_through[child] for child in children) or 1
            if len(children) > 1 and (rows - 1) * unbranched[node] >= least_saving:
                forks.add(node)
            else:
                rows_through[node] = rows
        return forks

    def paths(self, forks: Collection[int] = ()) -> Iterator[Cut]:
        """Yield the tree as unbranched token sequences, cut at `forks` to reuse a KV cache."""
        path: list[int] = []
        numbers = count()
        pending: list[tuple[int, int, int | None]]
        pending = [(node, 0, None) for node in self._children[_ROOT].values()]
        while pending:
            node, start, parent = pending.pop()
            path[self._depths[node] :] = [node]
            if node in forks or not self._children[node]:
                yield Cut(path[start:], parent)
                start, parent = len(path), next(numbers)
            pending.extend((child, start, parent) for child in self._children[node].values())

    def subtrees(self, row_limit: int) -> Iterator[Cut]:
        """Yield the tree as depth-first sequences of at most `row_limit` tokens, for tree masks."""
        row: list[int] = []
        path: list[int] = []
        pending = list(reversed(self._children[_ROOT].values()))
        remaining = len(self._tokens)
        even_length = _even_row_length(remaining)
        while pending:
            run = [pending.pop()]  # of nodes with no branch between them
            while len(children := self._children[run[-1]].values()) == 1:
                run += children
            pending += reversed(children)
            depth = self._depths[run[0]]
            is_new_branch = depth < len(path)
            is_full = len(row) + len(run) > _PREFERRED_ROW_TOKENS
            is_worth_cutting = (
                (is_full or (is_new_branch and len(row) >= even_length))
                and len(row) >= max(_SHORTEST_ROW, _ROW_TOKENS_PER_REPEATED_TOKEN * depth)
                and remaining >= _SHORTEST_ROW
            )
            del path[depth:]
            if is_worth_cutting or len(row) + len(run) > row_limit:
                yield Cut(row, is_packed=True)
                row, even_length = path.copy(), _even_row_length(depth + remaining)
            row += run
            path += run
            remaining -= len(run)
        yield Cut(row, is_packed=True)


def _even_row_length(tokens: int) -> float:
    """Return the length that splits `tokens` evenly into sequences of at most 256 tokens."""
    with_repeats = tokens * (1 + _USUAL_REPEATS)
    return with_repeats / ceil(with_repeats / _PREFERRED_ROW_TOKENS)


def packing_obstacle(network: Network, encoder: TextEncoder) -> str | None:
    """Return why the model cannot score prefix trees packed into rows, or None if it can."""
    window = attention_window(network.module)
    length = min(_CHECK_TOKENS, max(2, window // 2)) if window else _CHECK_TOKENS
    texts = [tokens[:length] for tokens in encoder.encode(_CHECK_TEXTS)]
    tree = _tree_of_texts(encoder, texts)
    cuts = tree.subtrees(window or sys.maxsize)
    return _design_obstacle(network.module) or _failed_check(network, tree, cuts, "packed rows")


def branching_obstacle(network: Network, encoder: TextEncoder) -> str | None:
    """Return why the model cannot continue rows from its KV cache, or None if it can."""
    texts = [tokens[:_CHECK_TOKENS] for tokens in encoder.encode(_CHECK_TEXTS)]
    # Models have other code for one new token than for several.
    texts += [(*texts[0][:-3], *text[-2:]) for text in texts[1:]]
    tree = _tree_of_texts(encoder, texts)
    cuts = tree.paths(tree.forks(least_saving=0))
    failure = _failed_check(network, tree, cuts, "rows that go on from its cache")
    return failure or _forgotten_state(network)


@torch.no_grad()
def _forgotten_state(network: Network) -> str | None:
    """Return a message if the model ignores its cached recurrent state, or else None."""
    forward, rows = network.forward(), [ANY_ROW]
    kv_cache = forward(rows, keep=True).kv_cache
    assert kv_cache
    spoilt = [tensor.fill_(torch.nan) for kind, tensor in kv_cache.tensors() if "recurrent" in kind]
    if spoilt and not forward(rows, kv_cache).logits().isnan().any():
        return "it forgets its cached state when it is given several tokens"
    return None


def _design_obstacle(model: PreTrainedModel) -> str | None:
    """Say why the architecture cannot take a tree-shaped attention mask, or return None."""
    config = model.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ())
    if getattr(model, "_is_stateful", False) or layers - _ATTENTION_LAYERS:
        return "it has layers with a running state, which no mask can split"
    if getattr(config, "alibi", False):
        return "its ALiBi biases follow the place in the row"
    if not takes_positions(model):
        return "it takes no position ids"
    if (kernel := config._attn_implementation) not in ("eager", "sdpa"):
        return f"its attention kernel, {kernel}, takes no dense mask"
    return None


def attention_window(model: PreTrainedModel) -> int | None:
    """Return the model's smallest sliding window or built-in mask size, or None if none."""
    config = model.config.get_text_config()
    limits = [buffer.shape[-1] for buffer in model.buffers() if buffer.dim() == 4]
    if set(getattr(config, "layer_types", None) or ()) != {"full_attention"}:
        limits += [getattr(config, name, None) for name in _WINDOW_SETTINGS]
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


def _tree_of_texts(encoder: TextEncoder, texts: Sequence[Tokens]) -> PrefixTree:
    """Build a prefix tree that scores all tokens but the first of each text, for a self-check."""
    return PrefixTree([ScoreRequest(encoder.opening + t[:1], AnswerTokens([t[1:]])) for t in texts])


def _failed_check(network: Network, tree: PrefixTree, cuts: Iterable[Cut], rows: str) -> str | None:
    """Return a message if scoring with shared prefixes differs from plain scoring, else None."""
    plain = Readout.join(tree.read(network, tree.paths())).logprobs
    try:
        fast = Readout.join(tree.read(network, cuts)).logprobs
    except _REJECTIONS as error:
        return f"it rejects {rows} ({type(error).__name__}: {first_line(error)})"
    gap = np.abs(fast - plain).mean()
    if not gap <= _TOLERANCE.get(network.dtype, _FULL_PRECISION_TOLERANCE):
        return f"{rows} are off by {gap:.2g} per token in a self-check"
    return None
