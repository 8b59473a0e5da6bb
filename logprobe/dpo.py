"""TRL's DPOTrainer, with the reference's logprobs from `logprobe score --pair-fields`."""

from typing import Any

import trl

from logprobe.errors import LogprobeError

_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")


class DPOTrainer(trl.DPOTrainer):  # type: ignore[misc, name-defined]
    """Takes the two columns of each data set, and neither loads nor runs a reference model. Set
    `precompute_ref_log_probs=True`, under which TRL's own class would compute them again."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if not self.args.precompute_ref_log_probs:
            raise LogprobeError("Set precompute_ref_log_probs=True, or TRL ignores the columns.")

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        if self.args.ld_alpha is not None:
            raise LogprobeError("`ld_alpha` weighs the reference's tokens, and the columns do not.")
        if missing := [column for column in _COLUMNS if column not in dataset.column_names]:
            raise LogprobeError(f"The {name} data lack {missing[0]}; see --pair-fields.")
        for index, row in enumerate(dataset):
            if problem := self._problem(row):
                raise LogprobeError(f"Row {index} of the {name} data {problem}.")
        return dataset

    def _problem(self, row: dict[str, Any]) -> str | None:
        """Returns why a row's sums are not over the tokens that the trainer sees, or None."""
        if any(row[column] is None for column in _COLUMNS):
            return "was not scored; leave out the rows that have an `error`"
        results = (v for v in row.values() if isinstance(v, dict) and "prompt_token_count" in v)
        result, prompt, longest = next(results, None), len(row["prompt_ids"]), self.args.max_length
        for side in ("chosen", "rejected"):
            end = prompt + len(row[f"{side}_ids"])
            if longest is not None and end > longest and self.args.truncation_mode != "keep_start":
                return "loses its beginning to `max_length`, and was scored with it"
            count = min(end, longest or end) - max(prompt, 1)
            if result is not None and count != (scored := result[side]["token_count"]):
                return (
                    f"has {count} {side} tokens, and {scored} were scored. The tokenizer and its "
                    "template must be the same, and --window the trainer's `max_length`"
                )
        return None
