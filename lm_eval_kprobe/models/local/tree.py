"""A prefix tree of token sequences, cut into rows that a causal model can run."""

from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from itertools import count, pairwise

import numpy as np

from lm_eval_kprobe.models.answers import Request
from lm_eval_kprobe.models.local.network import Network
from lm_eval_kprobe.models.local.rows import Readout, Row
from lm_eval_kprobe.models.queries import Ints
from lm_eval_kprobe.models.tokens import Tokens, shared_length

_ROOT = -1
# Attention costs the square of a row's length, so short rows are best unless they repeat much.
_PREFERRED_ROW_TOKENS = 256
_ROW_TOKENS_PER_REPEATED_TOKEN = 8
# A shorter last row would need a pass of its own, and that reads all the weights again.
_SHORTEST_LAST_ROW = 64
# Fewer saved tokens do not pay for the copies of the state, nor for the passes that it adds.
_LEAST_SAVING = 16

_Cut = tuple[list[int], int | None]
"""A row's nodes, and the number of the row that it continues."""


class PrefixTree:
    """Holds each distinct prefix of the requests once, as a node."""

    def __init__(self, requests: Sequence[Request]) -> None:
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

    def read_packed(self, network: Network, row_limit: int) -> list[Readout]:
        """Run whole subtrees as rows of up to `row_limit` tokens."""
        return self._read(network, [(nodes, None) for nodes in self._cut(row_limit)], packed=True)

    def read_branching(self, network: Network, least_saving: int = _LEAST_SAVING) -> list[Readout]:
        """Run a prefix once, and its branches from its state, wherever that saves enough tokens."""
        return self._read(network, list(self._paths(self._forks(least_saving))), packed=False)

    def read_plain(self, network: Network) -> list[Readout]:
        """Run each path from its start."""
        return self._read(network, list(self._paths(forks=())), packed=False)

    def _read(self, network: Network, cuts: Sequence[_Cut], *, packed: bool) -> list[Readout]:
        row_of = np.empty(len(self._tokens), dtype=np.intp)
        column_of = np.empty_like(row_of)
        for number, (nodes, _) in enumerate(cuts):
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
            for (nodes, parent), (start, end) in zip(cuts, pairwise(bounds), strict=True)
        ]
        in_row_order = Readout.join(network.read(rows, causal=True))
        return in_row_order.take(np.argsort(order)).split(self._request_sizes)

    def _insert(self, request: Request) -> Ints:
        """Add the context and the stems that are asked. Return the node before each target."""
        shared, path = shared_length(self._last_context, request.context), self._last_path
        del path[shared + 1 :]
        for token in request.context[shared:]:
            path.append(self._child(path[-1], token))
        self._last_context = request.context
        stems, asked = request.answers.stems[0], request.stems
        if isinstance(request.places, slice):
            nodes = [path[-1]]
            for earlier, token in stems:
                nodes.append(self._child(nodes[earlier], token))
            return np.array(nodes)[asked]
        node_of = np.full(len(stems) + 1, path[-1])
        for stem in np.bincount(asked).nonzero()[0].tolist():
            node_of[stem] = reduce(self._child, request.answers.stem_tokens[stem], path[-1])
        return node_of[asked]

    def _child(self, parent: int, token: int) -> int:
        node = self._children[parent].setdefault(token, len(self._tokens))
        if node == len(self._tokens):
            self._tokens.append(token)
            self._depths.append(0 if parent == _ROOT else self._depths[parent] + 1)
            self._children[node] = {}
        return node

    def _forks(self, least_saving: int) -> set[int]:
        """Choose the nodes at which the model's state is kept. A child follows its parent."""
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

    def _paths(self, forks: Collection[int]) -> Iterator[_Cut]:
        """Yield the path to each fork and each leaf, from the fork before it."""
        path: list[int] = []
        numbers = count()
        pending: list[tuple[int, int, int | None]]
        pending = [(node, 0, None) for node in self._children[_ROOT].values()]
        while pending:
            node, start, parent = pending.pop()
            path[self._depths[node] :] = [node]
            if node in forks or not self._children[node]:
                yield path[start:], parent
                start, parent = len(path), next(numbers)
            pending.extend((child, start, parent) for child in self._children[node].values())

    def _cut(self, row_limit: int) -> Iterator[list[int]]:
        """Walk depth first. A new row starts with the ancestors of its first new node."""
        row: list[int] = []
        path: list[int] = []
        pending = list(reversed(self._children[_ROOT].values()))
        remaining = len(self._tokens)
        while pending:
            run = [pending.pop()]  # of nodes with no branch between them
            while len(children := self._children[run[-1]].values()) == 1:
                run += children
            pending += reversed(children)
            depth = self._depths[run[0]]
            is_worth_cutting = (
                depth < len(path)  # a new branch
                and len(row) >= max(_PREFERRED_ROW_TOKENS, _ROW_TOKENS_PER_REPEATED_TOKEN * depth)
                and remaining >= _SHORTEST_LAST_ROW
            )
            del path[depth:]
            if is_worth_cutting or len(row) + len(run) > row_limit:
                yield row
                row = path.copy()
            row += run
            path += run
            remaining -= len(run)
        yield row
