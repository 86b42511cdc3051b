"""What a back end would launch for a call. csrc/core/description.h is the other side."""

from typing import Any, NamedTuple


class Launch(NamedTuple):
    family: str
    results: list[str]  # of y, dx, dw and db
    text: str
    figures: dict[str, Any]
    counts: dict[str, float]  # of the cost model's terms, in the order of its table

    @property
    def kernel(self) -> tuple[Any, ...]:
        """Launches that differ in this may run different code."""
        return self.family, self.figures.get("instance"), *self.results


class Plan(NamedTuple):
    launches: list[Launch]
    refusals: dict[str, str]  # by family, where the plan falls to a general kernel
    workspace_bytes: int
    pads: bool  # whether the launches work on a padded copy

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Plan":
        launches = [Launch(**launch) for launch in fields["launches"]]
        return cls(launches, fields["refusals"], fields["workspace_bytes"], fields["pads"])

    @property
    def families(self) -> set[str]:
        return {launch.family for launch in self.launches}

    @property
    def cycles(self) -> float:
        """As the CUDA planner estimates them."""
        return sum(launch.figures["cycles"] for launch in self.launches)

    def __str__(self) -> str:
        text = " + ".join(launch.text for launch in self.launches) or "nothing"
        return f"a padded copy, then {text}" if self.pads else text
