"""The self-check's trials for the layers that need nothing of an engine but a function to call."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torch import Tensor

from tilestep.integrations.common.self_check import Trial, noise
from tilestep.integrations.common.sites import Site

# Our kernels for a single token, for a few and for many all differ.
_MOE_TOKENS, _SITE_TOKENS = (1, 8, 96), (1, 16)
_CANDIDATES = 1024
Run = Callable[..., Tensor]


def block_trials(router: Tensor, top_k: int, ours: Run, theirs: Run) -> Iterator[Trial]:
    """Each side takes x. A near tie may go either way, so these are the tokens whose last choice is clearest."""
    x = noise(_CANDIDATES, router.shape[1], like=router)
    best = (x.float() @ router.float().t()).topk(min(top_k + 1, len(router))).values
    clearest = (best[:, top_k - 1] - best[:, -1]).argsort(descending=True)
    for tokens in _MOE_TOKENS:
        yield _trial(f"a step of {tokens} tokens", ours, theirs, x[clearest[:tokens]])


def experts_trials(like: Tensor, experts: int, top_k: int, ours: Run, theirs: Run) -> Iterator[Trial]:
    """Each side takes x, whose rows are as `like`'s, and then the routes' weights, their ids and the logits."""
    for tokens in _MOE_TOKENS:
        logits = noise(tokens, experts, like=like.float())
        best, ids = logits.topk(top_k)
        x = noise(tokens, like.shape[-1], like=like)
        yield _trial(f"a step of {tokens} tokens", ours, theirs, x, best.softmax(1), ids.int(), logits)


def site_trials(sites: Sequence[Site], like: Tensor) -> Iterator[Trial]:
    """A trial for each projection, since a large one would hide the errors of a small one."""
    for number, site in enumerate(sites):
        width = len(site.norm.weight) if site.norm else site.linears[0].in_features
        for tokens in _SITE_TOKENS if site.is_served else ():
            x, residual = noise(2, tokens, width, like=like)
            for index in range(max(len(site.linears), 1)):
                step = f"site {number}.{index} with {tokens} tokens"
                yield _trial(step, partial(_our_site, site, index), partial(_their_site, site, index), x, residual)


def _our_site(site: Site, index: int, x: Tensor, residual: Tensor) -> Tensor:
    return site.run(x, residual if site.norm else None)[0][index]


def _their_site(site: Site, index: int, x: Tensor, residual: Tensor) -> Tensor:
    normed = site.norm(x, residual)[0] if site.norm else x
    return site.linears[index](normed) if site.linears else normed


def _trial(step: str, ours: Run, theirs: Run, *inputs: Tensor) -> Trial:
    """An engine may overwrite its inputs, so it gets copies."""
    return Trial(step=step, ours=partial(ours, *inputs), theirs=lambda: theirs(*map(Tensor.clone, inputs)))
