"""The rest of a sharded lookup: rows are pooled where they lie, and the vectors go back. Gradients take the same road.

a holder's output      [ for each other rank: its pieces' vectors | for itself ]
                                 │ all-to-all                        │
a reader's input       [ from each other rank: pieces' vectors ]  [ own ]  [ replicas' ]  → copied or added in place
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from holdall.distributed.ids import Delivery
from holdall.distributed.routes import Dealt, Piece, Routes
from holdall.distributed.team import Team
from holdall.nn.devices import backend
from holdall.nn.plan import Batch, Feature, Plan, Recipe
from holdall.nn.row_gradient import RowGradient, table_gradients
from holdall.nn.storage import plain


class Holding:
    """The pieces of one stop, as a ragged lookup on behalf of so many ranks."""

    def __init__(self, recipe: Recipe, pieces: Sequence[Piece], readers: int, dtype: torch.dtype) -> None:
        self.widths, self._dtype = np.array([len(piece.block.columns) for piece in pieces], np.int64), dtype
        tables = [recipe.features[piece.feature].table for piece in pieces]
        self._shapes = {table: piece.block.shape for table, piece in zip(tables, pieces, strict=True)}
        places = {table: place for place, table in enumerate(self._shapes)}
        features = [
            Feature(str(key), places[table], "sum" if piece.partial else recipe.features[piece.feature].reduction)
            for key, (piece, table) in enumerate([*zip(pieces, tables, strict=True)] * readers)
        ]
        names, widths = [recipe.tables[table] for table in places], [width for _, width in self._shapes.values()]
        own = Recipe(names, features, str(dtype).removeprefix("torch."), widths=widths)
        self._plan = Plan(own.text(), tuple(feature.key for feature in features))

    def look_up(self, weights: Sequence[Tensor], batch: Batch) -> Tensor:
        if not self._shapes:
            return weights[0].new_empty(0, dtype=self._dtype)
        return backend(weights[0].device).forward(self._plan, [weights[each] for each in self._shapes], batch)[0]

    def gradients(self, batch: Batch, gradient: Tensor, scale: float) -> dict[int, RowGradient]:
        if not self._shapes:
            return {}
        found = table_gradients(self._plan, [*self._shapes.values()], batch, gradient, None, scale=scale, private=True)
        return dict(zip(self._shapes, found, strict=True))

    def weight_gradient(self, weights: Sequence[Tensor], batch: Batch, gradient: Tensor) -> Tensor:
        if not self._shapes:
            return gradient.new_empty(0, dtype=torch.float32)
        tables = [weights[each] for each in self._shapes]
        return backend(gradient.device).sample_weight_gradient(self._plan, tables, batch, gradient)


class Network:
    """What stays the same from one call of a collection to the next."""

    def __init__(self, team: Team, recipe: Recipe, routes: Routes, dtype: torch.dtype) -> None:
        self.team, self.routes, self.dtype = team, routes, dtype
        self.held = Holding(recipe, routes.pieces[routes.at(team.size - 1)], team.size, dtype)
        self.replicas = Holding(recipe, routes.pieces[routes.at(team.size)], 1, torch.float32)
        self.widths = np.array([len(piece.block.columns) for piece in routes.pieces])
        self.feature_widths = [recipe.widths[feature.table] for feature in recipe.features]

    def by_rank(self, of_stops: Sequence[int]) -> list[int]:
        """Sizes for an exchange, in which a rank sends itself nothing."""
        rank = self.team.rank
        return [*of_stops[:rank], 0, *of_stops[rank : self.team.size - 1]]

    def totals(self, of_pieces: Any) -> list[int]:
        """For each stop."""
        return np.diff(np.concatenate([[0], np.cumsum(of_pieces)])[self.routes.starts]).tolist()  # type: ignore[no-any-return]


class Trip:
    """One call of a collection, once its ids have been exchanged."""

    def __init__(self, network: Network, plan: Plan, batch: Batch, dealt: Dealt, delivery: Delivery) -> None:
        self.network, self.plan, self.learns = network, plan, delivery.learns
        self._team, self._dealt, self._delivery, self._id_count = network.team, dealt, delivery, len(batch.ids)
        self._shape = plan.output_shape(network.feature_widths, batch)
        self._places = plan.places(network.feature_widths, batch.bags_per_key, samples=self._shape[0])
        self._piece_sizes = dealt.bags * network.widths
        self._read = network.totals(self._piece_sizes)  # elements that this rank gets from each stop
        self._held = [int(parcel.bags @ network.held.widths) for parcel in delivery.parcels]  # and gives to each

    def forward(self, weights: Sequence[Tensor]) -> Tensor:
        network, device = self.network, weights[0].device
        empty = partial(backend(device).empty, device=device)
        self._batch = network.routes.joined(self._delivery.parcels, device)
        sent, own = network.held.look_up(weights, self._batch).split([sum(self._held[:-1]), self._held[-1]])
        received = empty([sum(self._read[:-2])], network.dtype)
        wait = self._team.exchange(
            "exchanging vectors", sent, network.by_rank(self._held), received, network.by_rank(self._read)
        )
        self._replicas_batch = network.routes.joined(self._dealt.parcels[-1:], device)
        of_replicas = network.replicas.look_up(weights, self._replicas_batch)
        out = empty(self._shape, torch.float32)
        if self._dealt.skipped is not None and not network.routes.pools:
            out.zero_()
        wait()

        filled: set[int] = set()  # the features whose bags have a partial sum so far
        for piece, vectors, place, rows in self._parts(out, received, own, of_replicas):
            if rows is not None:
                place.index_copy_(0, rows, vectors.float())
            elif piece.feature in filled:
                place.add_(vectors)
            else:
                place.copy_(vectors)
            if piece.partial:
                filled.add(piece.feature)
        return out

    def backward(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of the two holdings' outputs."""
        network, empty = self.network, partial(backend(gradient.device).empty, device=gradient.device)
        sent, of_held = empty([sum(self._read[:-2])], network.dtype), empty([sum(self._held)], network.dtype)
        received, own = of_held.split([sum(self._held[:-1]), self._held[-1]])
        of_replicas = empty(self._read[-1:], torch.float32)
        for _, vectors, place, rows in self._parts(plain(gradient), sent, own, of_replicas):
            vectors.copy_(place if rows is None else place.index_select(0, rows))
        self._team.exchange(
            "exchanging gradients", sent, network.by_rank(self._read), received, network.by_rank(self._held)
        )()
        return of_held, of_replicas

    def table_gradients(self, of_held: Tensor, of_replicas: Tensor) -> dict[int, RowGradient]:
        """Averaged over the ranks, but for the replicas', which are averaged along with the dense layers."""
        held = self.network.held.gradients(self._batch, of_held, 1 / self._team.size)
        return held | self.network.replicas.gradients(self._replicas_batch, of_replicas, 1.0)

    def weight_gradient(self, weights: Sequence[Tensor], of_held: Tensor, of_replicas: Tensor) -> Tensor | None:
        """Of this rank's sample weights, if it wants one. It helps the others to theirs in any case."""
        network, (*_, origins, shares, _) = self.network, self._dealt
        held, read = [len(parcel.rows) for parcel in self._delivery.parcels], network.totals(self._dealt.counts)
        sent, own = network.held.weight_gradient(weights, self._batch, of_held).split([sum(held[:-1]), held[-1]])
        received = sent.new_empty(sum(read[:-2]))
        doing = "exchanging the gradients of sample weights"
        self._team.exchange(doing, sent, network.by_rank(held), received, network.by_rank(read))()
        if origins is None or shares is None:
            return None
        dealt = torch.cat([received, own, network.replicas.weight_gradient(weights, self._replicas_batch, of_replicas)])
        return torch.zeros(self._id_count, device="cpu").index_add_(0, origins, dealt.cpu() * shares)

    def _parts(self, out: Tensor, *buffers: Tensor) -> Iterator[tuple[Piece, Tensor, Tensor, Tensor | None]]:
        """Each piece, its vectors in the buffers, their place in `out`, and which of its rows, if not all."""
        routes, (_, bags, counts, origins, *_) = self.network.routes, self._dealt
        spans = np.split(self._piece_sizes, routes.starts[-3:-1])
        parts = [part for buffer, sizes in zip(buffers, spans, strict=True) for part in _split(buffer, sizes)]
        rows = None if origins is None or routes.pools else _split(origins.to(out.device), counts)
        for number, (piece, part, count) in enumerate(zip(routes.pieces, parts, bags.tolist(), strict=True)):
            (_, height, start, stride), columns = self._places[piece.feature], piece.block.columns
            place = out.as_strided((height, len(columns)), (stride, 1), out.storage_offset() + start + columns.start)
            if count:
                yield piece, part.view(count, -1), place, rows[number] if rows and count < height else None


def _split(tensor: Tensor, sizes: Any) -> Sequence[Tensor]:
    return tensor.split_with_sizes(sizes.tolist())
