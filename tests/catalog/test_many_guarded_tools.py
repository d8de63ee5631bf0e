from toolcell_runtime.catalog.config import CatalogConfig
from toolcell_runtime.catalog.guards import Guards, review_guards


def tool(name, *, approval=False, sensitive=()):
    return Guards(approval=approval, sensitive=sensitive, folder="f", method=name, entry="a:call")


def review(now, remembered, **config):
    return review_guards(now, remembered, CatalogConfig.model_validate(config), (), ())


def test_the_records_of_a_folders_granted_tools_do_not_list_each_other():
    now = {f"t{n}": tool(f"t{n}") for n in range(100)}
    remembered = review(now, {}, grants={name: {"pin": False} for name in now}).remembered
    assert remembered == now


def test_guarded_neighbours_with_one_handler_are_told_from_a_renamed_tool():
    now = {"pay": tool("pay", approval=True), "look": tool("look", sensitive=("request.a",))}
    remembered = review(now, {}).remembered
    assert not review(now, remembered).problems
    renamed = {"look": now["look"], "give": tool("give")}
    assert list(review(renamed, remembered).problems) == ["give"]
