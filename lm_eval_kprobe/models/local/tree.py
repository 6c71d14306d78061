"""A prefix tree of token sequences, cut into rows that a causal model can run."""

from collections.abc import Iterator, Sequence

import numpy as np

from lm_eval_kprobe.models.answers import Request
from lm_eval_kprobe.models.local.network import Network
from lm_eval_kprobe.models.local.rows import Readout, Row
from lm_eval_kprobe.models.queries import Ints

_ROOT = -1
# Attention costs the square of a row's length, so short rows are best unless they repeat much.
_PREFERRED_ROW_TOKENS = 256
_ROW_TOKENS_PER_REPEATED_TOKEN = 8
# A shorter last row would need a pass of its own, and that reads all the weights again.
_SHORTEST_LAST_ROW = 64


class PrefixTree:
    """Holds each distinct prefix of the requests once, as a node."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._tokens: list[int] = []
        self._depths: list[int] = []
        self._children: dict[int, dict[int, int]] = {_ROOT: {}}
        # Each answer token is read off the node that precedes it.
        self._read_nodes = np.concatenate([self._insert(request) for request in requests])
        self._targets = np.concatenate([request.targets for request in requests])
        self._request_sizes = [len(request.targets) for request in requests]
        self.longest_path = max(self._depths) + 1

    def read(self, network: Network, *, row_limit: int | None) -> list[Readout]:
        """Score the tokens that the requests ask for.

        Rows are packed trees of up to `row_limit` tokens, or one path each if it is None.
        """
        node_rows = list(self._cut(row_limit))
        row_of = np.empty(len(self._tokens), dtype=np.intp)
        column_of = np.empty_like(row_of)
        for number, nodes in enumerate(node_rows):
            row_of[nodes], column_of[nodes] = number, np.arange(len(nodes))

        order = np.argsort(row_of[self._read_nodes], kind="stable")
        row_sizes = np.bincount(row_of[self._read_nodes], minlength=len(node_rows))
        rows = [
            Row(
                tokens=[self._tokens[node] for node in nodes],
                columns=column_of[self._read_nodes[reads]],
                targets=self._targets[reads],
                depths=[self._depths[node] for node in nodes] if row_limit else None,
            )
            for nodes, reads in zip(node_rows, np.split(order, row_sizes.cumsum()), strict=False)
            if len(reads)
        ]
        in_row_order = Readout.join(network.read(rows, causal=True))
        return in_row_order.take(np.argsort(order)).split(self._request_sizes)

    def _insert(self, request: Request) -> Ints:
        """Add the context and the stems that are asked. Return the node before each target."""
        end = _ROOT
        for token in request.context:
            end = self._child(end, token)
        stems, asked = request.answers.stems[0], request.stems
        nodes = {0: end}

        def node_of(stem: int) -> int:
            if stem not in nodes:
                earlier, token = stems[stem - 1]
                nodes[stem] = self._child(node_of(earlier), token)
            return nodes[stem]

        distinct, places = np.unique(asked, return_inverse=True)
        return np.array([node_of(stem) for stem in distinct.tolist()], dtype=np.intp)[places]

    def _child(self, parent: int, token: int) -> int:
        node = self._children[parent].setdefault(token, len(self._tokens))
        if node == len(self._tokens):
            self._tokens.append(token)
            self._depths.append(0 if parent == _ROOT else self._depths[parent] + 1)
            self._children[node] = {}
        return node

    def _cut(self, row_limit: int | None) -> Iterator[list[int]]:
        """Walk depth first. A new row starts with the ancestors of its first new node."""
        row: list[int] = []
        path: list[int] = []
        pending = list(reversed(self._children[_ROOT].values()))
        for remaining in range(len(self._tokens), 0, -1):
            node = pending.pop()
            pending.extend(reversed(self._children[node].values()))
            depth = self._depths[node]
            is_new_branch = depth < len(path)
            del path[depth:]
            enough = max(_PREFERRED_ROW_TOKENS, _ROW_TOKENS_PER_REPEATED_TOKEN * depth)
            worth_cutting = row_limit is None or (
                len(row) >= enough and remaining >= _SHORTEST_LAST_ROW
            )
            if (is_new_branch and worth_cutting) or len(row) == row_limit:
                yield row
                row = path.copy()
            row.append(node)
            path.append(node)
        yield row
