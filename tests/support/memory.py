"""The most memory that a call holds at once beyond its arguments, results included."""

import itertools

import torch


def torch_peak(call, device="cpu"):
    """From the allocator's own record, so that scratch inside an operation counts too."""
    call()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [x for x in profile.kineto_results.events() if x.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((x.nbytes() for x in events), initial=0))


def jax_peak(jitted, *arguments):
    """From the compiled program's plan."""
    plan = jitted.lower(*arguments).compile().memory_analysis()
    return plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
