from burgers_rl.cli import main

raise SystemExit(main())
