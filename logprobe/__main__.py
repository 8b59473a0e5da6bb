from logprobe.cli import main

raise SystemExit(main())
