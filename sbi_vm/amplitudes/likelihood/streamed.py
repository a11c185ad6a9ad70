"""An MC sample too large to hold: a part of it stays in memory, and the means pass over it all."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add

from torch import Tensor

from sbi_vm.parallel import in_threads
from sbi_vm.simulators.vector_meson.response import COVARIANCE_ROWS, Folded, Response, Summary
from sbi_vm.simulators.vector_meson.runs import Columns

__all__ = ["StreamedResponse"]


@dataclass(frozen=True)
class StreamedResponse(Response):
    """Its own rows are a `share` of those in `parts`, and `of_part` makes a response of each."""

    parts: Iterable[Columns]
    of_part: Callable[[Columns], Response]
    share: float

    @cached_property
    def yields(self) -> Tensor:
        return reduce(add, in_threads(lambda part: self.of_part(part).yields, self.parts))

    @property
    def relative_variance(self) -> float:
        return self.share * super().relative_variance

    def thinned(self, max_rows: int) -> Response:
        return self[:].thinned(max_rows)

    def fold(
        self,
        summary: Summary,
        c: Tensor,
        unsmeared: bool = False,
        covariance_rows: float = COVARIANCE_ROWS,
    ) -> Folded:
        def of_part(columns: Columns) -> Folded:
            part = self.of_part(columns)
            rows = covariance_rows * len(part) * self.share / len(self)
            return part.fold(summary, c, unsmeared, rows)

        return reduce(add, in_threads(of_part, self.parts))
