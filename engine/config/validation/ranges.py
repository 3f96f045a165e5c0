"""The ranges of the sampling fields that both a request and a server's defaults may set."""

from typing import Annotated

from pydantic import Field

Temperature = Annotated[float, Field(ge=0, le=1e6)]
TopK = Annotated[int, Field(ge=-1)]
TopP = Annotated[float, Field(gt=0, le=1)]
MinP = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=1e-6, le=1e6)]
