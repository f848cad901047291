"""The `parallelism` section of a role, and the flags and pods that it comes to."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from splitserve.errors import OptionError
from splitserve.options.parallel import MAX_RANKS, ParallelOptions
from splitserve_operator.resource.errors import InvalidResource
from splitserve_operator.resource.schema import Schema

Size = Annotated[int, Field(ge=1, le=MAX_RANKS)]

_FIELDS_BY_FLAG = {"--tp-size": "tensor", "--dp-size": "data", "--enable-dp-attention": "with `attention: data`"}


class Parallelism(Schema):
    tensor: Size = Field(default=1, description="The ranks that divide each layer.")
    pipeline: Size = Field(default=1, description="The stages that the layers are dealt to.")
    data: Size = Field(default=1, description="The engines in a worker, each with its own requests and DP rank.")
    attention: Literal["tensor", "data"] = Field(
        default="tensor", description="With `data`, the engines are made out of the `tensor` ranks, and add none."
    )
    experts: Literal["sliced", "whole"] = Field(
        default="sliced", description="Whether each of the `tensor` ranks has a slice of all experts, or some whole."
    )


@dataclass(frozen=True)
class Shape:
    """Of one worker."""

    sizes: dict[str, Any]  # as options of `serve`, without those that have their default
    num_ranks: int
    num_pods: int

    @classmethod
    def of(cls, role: str, parallelism: Parallelism, ranks_per_pod: int | None) -> "Shape":
        sizes = {
            "tp_size": parallelism.tensor,
            "pp_size": parallelism.pipeline,
            "dp_size": parallelism.data,
            "ep_size": parallelism.tensor if parallelism.experts == "whole" else 1,
        }
        given: dict[str, Any] = {name: size for name, size in sizes.items() if size > 1}
        if parallelism.attention == "data":
            given["enable_dp_attention"] = True
        try:
            num_ranks = ParallelOptions(**given).num_ranks
        except OptionError as error:
            problem = re.sub("--[-a-z]+", lambda flag: _FIELDS_BY_FLAG.get(flag[0], flag[0]), str(error))
            raise InvalidResource(("spec", role, "parallelism"), problem) from None
        if ranks_per_pod and num_ranks % ranks_per_pod:
            divisors = ", ".join(str(each) for each in range(1, num_ranks + 1) if num_ranks % each == 0)
            problem = f"{ranks_per_pod} must divide the ranks that parallelism makes, {num_ranks}, as these do"
            raise InvalidResource(("spec", role, "gpusPerPod"), f"{problem}: {divisors}")
        return cls(given, num_ranks, num_ranks // (ranks_per_pod or num_ranks))

    @property
    def ranks_per_pod(self) -> int:
        return self.num_ranks // self.num_pods

    @property
    def num_engines(self) -> int:
        return int(self.sizes.get("dp_size", 1))

    @property
    def is_group(self) -> bool:
        return self.num_pods > 1

    @property
    def options(self) -> dict[str, Any]:
        """Those that all pods of all such workers share."""
        return self.sizes | ({"nnodes": self.num_pods} if self.is_group else {})
