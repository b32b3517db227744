"""The tuning database: schema, migrations, results, the job queue and snapshots."""
