from tar_ext.cli import main

main()
