"""The device benchmark's results as a table."""

from typing import Any


def _print_checks(dtype: str, results: dict[str, Any]) -> None:
    parity, bits = results["parity"], results["same_bits"]
    print(
        f"\n{dtype}: {results['runner']}, started in {results['start_seconds']} s\n"
        f"parity: {'passed' if parity['passed'] else 'FAILED'}, largest error "
        f"{parity['largest_error']:.2g} of {parity['allowed']:.2g} allowed\n"
        f"same bits: {'passed' if bits['passed'] else 'FAILED'}, {bits['differing']} of "
        f"{bits['compared']} logprobs differ"
    )


def _print_rates(results: dict[str, Any]) -> None:
    print(
        f"{'tokens a second':<18}{'engine':>12}{'loop':>12}{'ratio':>9}{'GFLOP/s':>10}"
        f"{'of ceiling':>12}{'GPU busy':>10}"
    )
    for name, row in results["workloads"].items():
        busy = "" if row["gpu_busy"] is None else f"{row['gpu_busy']:>10.0%}"
        print(
            f"{name.replace('_', ' '):<18}{row['engine_tokens_per_second']:>12,.0f}"
            f"{row['loop_tokens_per_second']:>12,.0f}{row['speedup']:>8.1f}x"
            f"{row['gflops']:>10,.0f}{row['share_of_ceiling']:>12.0%}{busy}"
        )
    if results["without"]:
        rates = {
            name: row["engine_tokens_per_second"] for name, row in results["workloads"].items()
        }
        rows = {f"no {part}": row["tokens_per_second"] for part, row in results["without"].items()}
        print(f"\n{'':<22}" + "".join(f"{name.replace('_', ' '):>18}" for name in rates))
        for title, row in ({"all parts": rates} | rows).items():
            print(f"{title:<22}" + "".join(f"{rate:>18,.0f}" for rate in row.values()))


def print_table(results: dict[str, Any]) -> None:
    print(*(f"{name}: {value}" for name, value in results["setup"].items()), sep="\n")
    for dtype, measured in results["precisions"].items():
        _print_checks(dtype, measured)
        if "workloads" in measured:
            _print_rates(measured)
    if shares := results.get("exact_share_of_half"):
        listed = ", ".join(f"{name.replace('_', ' ')} {x:.0%}" for name, x in shares.items())
        print(f"\nthe exact rate, as a share of half precision's: {listed}")
