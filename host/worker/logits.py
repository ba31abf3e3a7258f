"""Plugins' logits processors. The engine asks them about a request, and the sampler runs them."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hookspecs import GenerateRequest, LogitsProcessor, RequestError
from hookspecs.validation import describe
from host.common.validation import sendable
from host.plugins.errors import FAULTS

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

PROCESSOR = "its logits processor"


@dataclass(frozen=True)
class Processors:
    """Those that want one request, by plugin. Every failure is a `RequestError`."""

    request: GenerateRequest
    wanting: Mapping[str, LogitsProcessor]

    @classmethod
    def of(
        cls, request: GenerateRequest, offered: Mapping[str, LogitsProcessor]
    ) -> Processors | None:
        wanting = {}
        for name, processor in offered.items():
            with failing_request(name, PROCESSOR):
                if processor.wants(request):
                    wanting[name] = processor
        return cls(request, wanting) if wanting else None

    def apply(self, tokens: Sequence[int], row: Tensor) -> None:
        for name, processor in self.wanting.items():
            with failing_request(name, PROCESSOR):
                result = processor.apply(self.request, tokens, row)  # type: ignore[func-returns-value]
                if result is not None and result is not row:
                    raise TypeError("apply must change the row in place, and return None")

    def unusable(self, best: float) -> RequestError:
        """For a row whose highest logit is not finite, once the constraint has been applied."""
        problem = "no token to sample" if best < 0 else f"a logit of {best}"
        plugins = " and ".join(self.wanting)
        return RequestError(f"the logits processor of {plugins} left {problem}", status=500)


@contextmanager
def failing_request(name: str, activity: str) -> Iterator[None]:
    """Whatever a plugin raises becomes a `RequestError` that can be sent."""
    try:
        yield
    except RequestError as error:
        raise RequestError(sendable(str(error)), error.field, error.status) from None
    except FAULTS as error:
        logger.exception("Plugin %s failed in %s", name, activity)
        problem = f"plugin {name} failed in {activity}: {describe(error)}"
        raise RequestError(sendable(problem), status=500) from None
