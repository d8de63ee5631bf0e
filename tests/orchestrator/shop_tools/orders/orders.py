def list_orders(count, customer, labels):
    if customer:
        raise KeyError("no such customer")
    return {"orders": [f"order-{number}" for number in range(count or 0)], "labels": labels}
