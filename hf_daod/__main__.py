from hf_daod.commands.main import main

main()
