"""Two tools whose records must be joined: 200 orders, and the customer of each."""

from dataclasses import dataclass

_REGIONS = ("north", "south", "east", "west")


@dataclass
class Order:
    id: str
    customer_id: str
    cents: int


@dataclass
class Orders:
    orders: list[Order]


@dataclass
class Customer:
    id: str
    name: str
    email: str
    region: str


def list_orders(count: int) -> Orders:
    """List the latest orders."""
    return Orders([Order(f"O-{n}", f"C-{n * 7}", 500 + n * 37 % 900) for n in range(count)])


def get_customer(id: str) -> Customer:
    """Look up one customer."""
    number = int(id.removeprefix("C-"))
    email = f"customer{number}@example.com"
    return Customer(id, f"Customer {number}", email, _REGIONS[number % 11 % 4])
