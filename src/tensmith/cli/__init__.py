"""The command line: one file per command. Each imports the library only when it runs, so --help is quick."""
