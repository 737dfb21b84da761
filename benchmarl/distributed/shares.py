"""What a rank computes from its share of a minibatch, and how the ranks' results are combined."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey
from torch import Tensor

from benchmarl.collective import Collective, sum_in_order
from benchmarl.tensordict_utils import FlatTensors
from benchmarl.torch_internals import copy_tensors
from benchmarl.training.update import Gradients, LossGradients

Name = tuple[str, Any]


class Share(NamedTuple):
    """One rank's results. The first two fields are those of `Gradients`."""

    values: FlatTensors
    td_errors: FlatTensors
    gradients: dict[str, list[Tensor | None]]  # Not clipped. By the name of the optimizer.

    def name_tensors(self) -> dict[Name, Tensor]:
        """Return the tensors in an order that is the same on all ranks, the gradients first."""
        named: dict[Name, Tensor] = {}
        for name, gradients in self.gradients.items():
            named |= {(name, i): each for i, each in enumerate(gradients) if each is not None}
        for section, tensors in (("values", self.values), ("td_errors", self.td_errors)):
            named |= {(section, key): tensors[key] for key in sorted(tensors, key=str)}
        return named


class ShareExchange:
    """Turns the ranks' shares into the whole minibatch's clipped gradients.

    A share travels as one flat message. Its first number says whether the rest has the form that
    the ranks have last agreed on, so that one collective usually does all.
    """

    def __init__(self, whole: LossGradients, collective: Collective, device: str):
        self._whole, self._collective, self._device = whole, collective, device
        self._form: list[Any] = []
        self._message = torch.zeros(1, device=device)
        self._mean = self._message.clone()
        self._places: dict[Name, slice] = {}
        self._sent: dict[Name, Tensor] = {}  # Views of `_message`, shaped like the share's tensors.
        self._means: dict[Name, Tensor] = {}  # The same of `_mean`.
        self._segments: dict[str, Tensor] = {}  # Each optimizer's gradients in `_mean`.
        self.result: Gradients | None = None  # Its memory stays, for the compiled step to read.

    def __call__(self, share: Share | None, per_sample: Collection[NestedKey]) -> Gradients | None:
        """Return the result, or None on all ranks if one has no share, or one of another form.

        Args:
            share: This rank's share, or None if computing it has failed.
            per_sample: The values that have a row for each sample. They are joined, not averaged.
        """
        tensors = {} if share is None else share.name_tensors()
        form: list[Any] = [(name, tuple(tensor.shape)) for name, tensor in tensors.items()]
        if share is not None:
            form += [len(each) for each in share.gradients.values()], sorted(per_sample, key=str)
        messages = self._send(tensors if form == self._form else {})
        if messages is None:
            if not all(each and each == form for each in self._collective.gather_values(form)):
                return None
            self._adopt(form, tensors)
            messages = self._send(tensors)
        assert share is not None
        assert messages is not None
        return self._combine(share, messages, per_sample)

    def _send(self, tensors: dict[Name, Tensor]) -> Tensor | None:
        """Return all ranks' messages, or None if one of them is empty."""
        self._message[0] = bool(tensors)
        if tensors:
            copy_tensors([*self._sent.values()], [*tensors.values()])
        messages = self._collective.gather(self._message)
        return messages if messages[:, 0].all() else None

    def _adopt(self, form: list[Any], tensors: dict[Name, Tensor]) -> None:
        """Lay out the message for shares of this form."""
        self._form, self._places, self._segments, self.result, end = form, {}, {}, None, 1
        for name, tensor in tensors.items():
            self._places[name], end = slice(end, end + tensor.numel()), end + tensor.numel()
        self._message, self._mean = torch.zeros(2, end, device=self._device)
        self._sent, self._means = (
            {name: flat[self._places[name]].view(each.shape) for name, each in tensors.items()}
            for flat in (self._message, self._mean)
        )
        for section in {section for section, _ in tensors}:
            places = [place for name, place in self._places.items() if name[0] == section]
            self._segments[section] = self._mean[places[0].start : places[-1].stop]

    def _combine(
        self, share: Share, messages: Tensor, per_sample: Collection[NestedKey]
    ) -> Gradients:
        def join(name: Name) -> Tensor:
            return messages[:, self._places[name]].reshape(-1, *self._means[name].shape[1:])

        torch.div(sum_in_order(messages), len(messages), out=self._mean)
        values = {
            key: join(("values", key)) if key in per_sample else self._means["values", key]
            for key in share.values
        }
        td_errors = {key: join(("td_errors", key)) for key in share.td_errors}
        gradients: list[Tensor | None] = []
        for name, own in share.gradients.items():
            means = [self._means.get((name, i)) for i in range(len(own))]
            norm = self._whole.measure(name, means, values)
            if (segment := self._segments.get(name)) is not None:  # They lie side by side in it.
                segment.copy_(self._whole.clip(segment, norm))
            gradients += means
        is_finite = torch.stack([self._whole.check_finite(n, values) for n in share.gradients])

        if self.result is None:
            like = [each for own in share.gradients.values() for each in own]
            kept = [g if g is None else g.new_empty(g.shape) for g in like]
            self.result = Gradients({k: v.clone() for k, v in values.items()}, {}, kept, is_finite)
        targets = [*map(self.result.values.get, values), *self.result.gradients]
        sources = [*values.values(), *gradients]
        copy_tensors([x for x in targets if x is not None], [x for x in sources if x is not None])
        self.result = self.result._replace(td_errors=td_errors, is_finite=is_finite)
        return self.result
