"""For trainers that read each microbatch from an iterator only when they run it.

pp/protocol/step.h calls this Setup::late_inputs. Such a trainer has no probe, and can exchange the
shapes itself.
"""
