"""A Griffe extension for `mkdocs build`: a public name means the function, not its module.

A family's `__init__.py` exports `rope` from its submodule `rope`. Python then has the function
under that name, but Griffe has the submodule, and would show its private contents.
"""

from typing import Any

import griffe


class PreferFunctions(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        for module in (pkg, *(x for x in pkg.modules.values() if not x.is_alias)):
            for name, member in list(module.members.items()):
                is_exported = member.is_alias and name in (module.exports or ())
                if is_exported and member.is_module and name in member.members:
                    function = member.final_target[name]
                    module.set_member(name, griffe.Alias(name, function, parent=module))
