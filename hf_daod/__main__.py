from hf_daod.cli import main

main()
