from tensorctl.main import main

main()
