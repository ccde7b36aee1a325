"""Where each rank sits. TP varies fastest, so that its groups stay inside a node; then CP, DP and PP."""

from dataclasses import dataclass

AXES = ("tp", "cp", "dp", "pp")


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    cp: int = 1
    dp: int = 1
    pp: int = 1
    sequence_parallel: bool = False

    @property
    def world(self) -> int:
        return self.tp * self.cp * self.dp * self.pp

    def coordinates(self, rank: int) -> dict[str, int]:
        places = {}
        for axis in AXES:
            rank, places[axis] = divmod(rank, getattr(self, axis))
        return places

    def groups(self, *axes: str) -> list[tuple[int, ...]]:
        """All ranks, in sets that differ only along these axes."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for rank in range(self.world):
            others = tuple(place for axis, place in self.coordinates(rank).items() if axis not in axes)
            groups.setdefault(others, []).append(rank)
        return [tuple(ranks) for ranks in groups.values()]
