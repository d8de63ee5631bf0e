"""Types that ordinary.py imports."""

import enum
from dataclasses import dataclass, field
from decimal import Decimal

from pydantic import BaseModel, Field, field_validator


class Size(enum.Enum):
    SMALL = "small"
    EXTRA_LARGE = "x-large"


class Line(BaseModel):
    sku: str = Field(alias="SKU", pattern=r"^[A-Z]{2}\d+$")
    price: Decimal
    size: Size = Size.SMALL

    @field_validator("price")
    @classmethod
    def is_not_free(cls, price):
        if not price:
            raise ValueError("nothing is free")
        return price


@dataclass
class Tree:
    """A node of a tree.

    Attributes:
        label: What the node says.
    """

    label: str
    children: list["Tree"] = field(default_factory=list)
