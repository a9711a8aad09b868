"""The main module of a process under `retrofpn run`.

A spawned worker imports its parent's main module before anything else. As that is this module and not the script,
the worker too installs the shims before the script imports Pointcept.
"""

from .launcher import execute_script

if __name__ in ("__main__", "__mp_main__"):
    execute_script(globals())
