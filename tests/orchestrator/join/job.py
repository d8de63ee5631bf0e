"""A job for tests and benchmarks: total the orders by their customers' regions.

The scripted models work out their answer from the results that they are sent, and nothing else.
"""

import json
from collections import Counter
from pathlib import Path

from tests.orchestrator.join.records import records
from tests.orchestrator.scripted import call

CONFIG = f'tool_folders = ["{Path(__file__).with_name("records")}"]\n'
COUNT = 200
TOOLS = ["list_orders", "get_customer"]
QUESTION = f"What do the latest {COUNT} orders come to in each region?"
_TOTAL = """\
totals = {}
for order, customer in zip(orders, customers):
    totals[customer["region"]] = totals.get(customer["region"], 0) + order["cents"]
print(sorted(totals.items()))
"""
SCRIPT = f"""\
orders = tools.list_orders(count={COUNT})["orders"]
customers = tools.map("get_customer", [{{"id": order["customer_id"]}} for order in orders])
{_TOTAL}"""
PEER_SCRIPT = f"""\
import asyncio
orders = (await list_orders(count={COUNT}))["orders"]
customers = await asyncio.gather(*[get_customer(id=order["customer_id"]) for order in orders])
{_TOTAL}"""


def _answer(regions_and_cents):
    totals = Counter()
    for region, cents in regions_and_cents:
        totals[region] += cents
    return str(sorted(totals.items()))


def answer(count):
    orders = records.list_orders(count).orders
    return _answer((records.get_customer(each.customer_id).region, each.cents) for each in orders)


def direct_model(count, calls_a_turn):
    def step(request):
        if not request.results:
            return [call("list_orders", count=count)]
        listed, *customers = map(json.loads, request.results)
        if rest := listed["orders"][len(customers) :]:
            return [call("get_customer", id=each["customer_id"]) for each in rest[:calls_a_turn]]
        pairs = zip(listed["orders"], customers, strict=True)
        return _answer((customer["region"], order["cents"]) for order, customer in pairs)

    return step


def for_count(code, count):
    return code.replace(f"count={COUNT}", f"count={count}")


def script_model(code, tool="run_script", printed="stdout"):
    def step(request):
        if not request.results:
            return [call(tool, code=code)]
        return json.loads(request.results[-1]).get(printed, request.results[-1]).strip()

    return step
