"""The entry point of every sandbox. It is compiled at each start, so it stays short."""

import sys

# Loaded under a name of its own, and off sys.path, so that no module of a tool can clash with it.
package = sys.modules["toolcell_guest"] = type(sys)("toolcell_guest")
package.__path__ = [__file__.rpartition("/")[0]]
role = {"worker": "worker", "template": "fork.template"}.get(sys.argv[-1], "supervisor")
__import__(f"toolcell_guest.{role}", fromlist=["main"]).main()
