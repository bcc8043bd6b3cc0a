"""`rankpool export`."""

from rankpool.commands.predict import run_parser
from rankpool.commands.summary import print_rows


def main(args: list[str]) -> None:
    parser = run_parser("export", "Write a trained network as a file that runs without rankpool.")
    parser.add_argument("--out", required=True, help="a .onnx file, or a .pt2 for torch.export")
    flags = parser.parse_args(args)

    from rankpool.runs.export import export_run
    from rankpool.runs.loading import load_run

    run = load_run(flags.run, flags.plugins, flags.ckpt_path, device="cpu")
    difference = export_run(run, flags.out)
    output = f"log_probs (batch, {len(run.classes)}), for the classes in the file's metadata"
    print_rows(
        [
            ("file", flags.out),
            ("input", "images (batch, {}, {}, {}), float32 from 0 to 1".format(*run.spec.shape)),
            ("output", "embeddings (batch, features) of the encoder" if run.few_shot else output),
            ("checked", f"within {difference:.1e} of the run's network"),
        ]
    )
