"""Live stages: describing, tracing and priming a module without leaving a trace."""
