from dytag_dist.cli import main

raise SystemExit(main())
