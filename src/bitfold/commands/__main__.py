from bitfold.commands.main import main

main()
