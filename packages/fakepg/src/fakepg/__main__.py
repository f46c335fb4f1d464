from fakepg._cli import command

command()
