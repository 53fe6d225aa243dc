from sglang_hisparse_rocm.cli import main

main(prog_name="hisparse-rocm")
