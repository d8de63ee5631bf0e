"""A runtime whose tools need images of their own."""

from tests.harness import Site, serving


def built_and_serving(folder, config, env=None):
    config += "\n[sandbox]\nwarm = 2\n"
    build = Site(folder, config, env).cli("build")
    assert build.returncode == 0, build.stdout + build.stderr
    return serving(folder, config, env)
