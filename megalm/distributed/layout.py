"""The mesh's axes and each rank's place on them. TP varies fastest, so that its groups stay inside a node."""

import math
from dataclasses import dataclass

AXES = ("tp", "cp", "dp", "pp")


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    cp: int = 1
    dp: int = 1
    pp: int = 1
    sequence_parallel: bool = False
    ep: int = 1  # Adds no ranks: a stage's TP x CP x DP ranks are also counted as EP x EDP.
    ring: int = 1  # Adds no ranks: the CP ranks form a ring of so many Ulysses groups.
    zero_group: int | None = None  # ZeRO shards over so many neighbouring ranks of DP x CP. None means all of them.

    @property
    def world(self) -> int:
        return self.tp * self.cp * self.dp * self.pp

    @property
    def edp(self) -> int:
        """The number of a stage's ranks that hold the same experts."""
        return self.tp * self.cp * self.dp // self.ep

    @property
    def ulysses(self) -> int:
        """The number of neighbouring CP ranks that split the heads between them around attention."""
        return self.cp // self.ring

    @property
    def cp_strategy(self) -> str:
        """The strategy of context parallelism, in words."""
        if self.ring > 1 and self.ulysses > 1:
            return f"Ulysses {self.ulysses} x ring attention {self.ring}"
        return "ring attention" if self.ring > 1 else "Ulysses"

    @property
    def shards(self) -> int:
        """The number of ranks that ZeRO shards a parameter over."""
        return self.zero_group or self.cp * self.dp

    @property
    def hybrid(self) -> bool:
        """Whether there are several ZeRO groups, each with a copy of all the state."""
        return self.shards < self.cp * self.dp

    @property
    def expert_shards(self) -> int:
        """The number of ranks that ZeRO shards an expert over under EP: its holders among a group's TP x DP x CP ranks.

        Where those ranks do not hold every expert equally often, the experts are not sharded.
        """
        copies, rest = divmod(self.tp * self.shards, self.ep)
        return 1 if rest else copies

    def size(self, *axes: str) -> int:
        """The number of ranks in a group along these axes."""
        return math.prod(getattr(self, axis) for axis in axes)

    def coordinates(self, rank: int) -> dict[str, int]:
        coordinates = {}
        for axis in AXES:
            rank, coordinates[axis] = divmod(rank, self.size(axis))
        return coordinates

    def groups(self, *axes: str) -> list[tuple[int, ...]]:
        """All ranks, in groups whose members differ only along these axes."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for rank in range(self.world):
            others = tuple(place for axis, place in self.coordinates(rank).items() if axis not in axes)
            groups.setdefault(others, []).append(rank)
        return [tuple(ranks) for ranks in groups.values()]

    def ep_groups(self) -> list[tuple[int, ...]]:
        """The ranks that hold all the experts between them. They are neighbours, to keep all-to-alls inside a node."""
        return [tuple(range(first, first + self.ep)) for first in range(0, self.world, self.ep)]

    def edp_groups(self) -> list[tuple[int, ...]]:
        """The ranks that hold the same experts."""
        return [stage[place :: self.ep] for stage in self.groups("tp", "cp", "dp") for place in range(self.ep)]


def neighbours(groups: list[tuple[int, ...]], size: int) -> list[tuple[int, ...]]:
    """Cuts each group into runs of `size` members."""
    return [ranks[first : first + size] for ranks in groups for first in range(0, len(ranks), size)]


def counterparts(groups: list[tuple[int, ...]], size: int) -> list[tuple[int, ...]]:
    """The members of each group that have the same place in their runs of `neighbours`."""
    return [ranks[place::size] for ranks in groups for place in range(size)]
