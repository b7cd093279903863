"""Sets up Triton's interpreter, which runs the portable kernels where there is no GPU."""

import dataclasses
import os


def install():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any is imported
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    # With this, each sum or product of integers is eight operations, for a check that only debugging reads.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)

    # Interpreted, `constant - tensor` comes out as a constant that holds a tensor, which Triton 3.8 then refuses.
    tl.constexpr.__new__ = lambda kind, value=None: value if isinstance(value, tl.tensor) else object.__new__(kind)

    # Every call between jit functions patches the whole language again, which takes most of a kernel's time.
    # Once for each module in each launch is enough.
    launch, call, patched = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def launch_afresh(self, *arguments, **named):
        patched.clear()
        return launch(self, *arguments, **named)

    def call_quickly(self, *arguments, **named):
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **named)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **named)

    InterpretedFunction.run, InterpretedFunction.__call__ = launch_afresh, call_quickly
