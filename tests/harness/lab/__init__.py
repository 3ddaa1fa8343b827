"""The lab: nodes that run Sandgate, one veth away from a mock world, with no route out.

`python -m harness.lab COMMAND...` runs a command in the world's namespaces. Everything that the
command starts, mounts or configures ends with it.
"""
