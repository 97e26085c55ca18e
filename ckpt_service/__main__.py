from ckpt_service.cli.main import main

main(prog_name="ckpt-service")
