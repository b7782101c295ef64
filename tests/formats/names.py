"""The names in the samples, with markup, quotes and formula prefixes that must be escaped."""

MACHINE = '=1+1 <marquee>"press" [/red]\'; DROP TABLE tasks; --'
NODE = '+<marquee>"pi" [bold] \\'
CHANNELS = ("=SUM(A1) <marquee>", '[/bold] "flow" $\\q$ {0} %s', "@t's :fire: &amp;")
CLASSES = ("healthy", "=cmd|'wear' </script><marquee>\"[/x]")
TASK_ID = "=lot <marquee>"
