"""The host for Megatron-core's pipeline schedules.

It is imported right after they are, while the rest of megatron.core is still being imported. So its
modules import only what the schedules have imported, and look up the rest when a step runs.
"""
