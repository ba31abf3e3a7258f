"""The plugin's settings, and the combinations that it refuses."""

from typing import Annotated, Literal

from msgspec import Meta

from hookspecs import ConfigError, Count, Options, option

HALF_LIVES = {"smooth": 2.0, "responsive": 0.5}
AUTO_LANES = 4

Positive = Annotated[float, Meta(gt=0, le=1e9)]
Share = Annotated[float, Meta(gt=0, lt=1)] | Literal["auto"] | None
HalfLife = Positive | Literal["smooth", "responsive"] | None


class ShareOptions(Options, frozen=True):
    prefill_compute_share: Annotated[
        Share, option("Prefill's share of the time while streams run: between 0 and 1, or auto.")
    ] = 0.4
    prefill_compute_half_life: Annotated[
        HalfLife,
        option("How fast auto moves: smooth (2 s, the default), responsive (0.5 s), or seconds."),
    ] = None
    max_parallel_prefills: Annotated[
        Count | Literal["auto"], option("Prompts that are prefilled concurrently. auto is 4.")
    ] = 1
    prefill_policy: Annotated[
        Literal["round-robin", "decode-aware"],
        option("decode-aware favours the prompt nearest its end while few requests decode."),
    ] = "round-robin"
    decode_refill_target: Annotated[
        Count | Literal["auto"],
        option("The decodes that decode-aware aims for. auto is --max-parallel-prefills."),
    ] = "auto"
    max_decode_gap_ms: Annotated[
        Positive | None, option("Size prefill chunks so that streams wait no longer than this.")
    ] = None

    def lanes(self, max_num_seqs: int) -> int:
        asked = self.max_parallel_prefills
        return min(AUTO_LANES, max_num_seqs) if asked == "auto" else asked

    def refill_target(self, max_num_seqs: int) -> int:
        asked = self.decode_refill_target
        return self.lanes(max_num_seqs) if asked == "auto" else asked

    def check_against(self, max_num_seqs: int) -> None:
        if self.prefill_compute_half_life is not None and self.prefill_compute_share != "auto":
            raise ConfigError("--prefill-compute-half-life needs --prefill-compute-share auto")
        if self.prefill_policy == "decode-aware" and self.lanes(max_num_seqs) == 1:
            raise ConfigError(
                "--prefill-policy decode-aware needs 2 or more parallel prefills; "
                "raise --max-parallel-prefills, and --max-num-seqs if it is 1"
            )
        if self.decode_refill_target != "auto" and self.prefill_policy != "decode-aware":
            raise ConfigError("--decode-refill-target needs --prefill-policy decode-aware")
        for flag, value in [
            ("--max-parallel-prefills", self.lanes(max_num_seqs)),
            ("--decode-refill-target", self.refill_target(max_num_seqs)),
        ]:
            if value > max_num_seqs:
                raise ConfigError(
                    f'{flag} {value} exceeds --max-num-seqs {max_num_seqs}; lower it or use "auto"'
                )
