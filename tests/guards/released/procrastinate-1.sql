-- The tables that the guard of jobctl 0.1.0 wrote, from pg_dump, with the traceback's folders cut.
CREATE TABLE jobctl_guard (
    format integer NOT NULL,
    worker_at timestamp with time zone
);
CREATE TABLE jobctl_parked (
    job_id bigint NOT NULL,
    state text,
    record text,
    after_event bigint,
    put_off_at timestamp with time zone
);
CREATE TABLE jobctl_traffic (
    wire_name text NOT NULL,
    version integer NOT NULL,
    enqueued bigint NOT NULL,
    dequeued bigint NOT NULL,
    enqueued_at timestamp with time zone,
    dequeued_at timestamp with time zone
);
INSERT INTO jobctl_guard VALUES (1, '2026-12-31 09:22:53.595704+00');
INSERT INTO jobctl_parked VALUES (1, 'quarantined', '{"format":1,"state":"quarantined","reason":"no-handler","error":"no handler has this name","traceback":null,"at":1798708973533,"native":{}}', 4, NULL);
INSERT INTO jobctl_parked VALUES (2, 'dead', '{"format":1,"state":"dead","reason":"exhausted","error":"KeyError: ''last''","traceback":"Traceback (most recent call last):\n  File \"procrastinate/worker.py\", line 328, in _process_job\n    job_result.result = await middleware.compose(\n                        ^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"procrastinate/worker.py\", line 326, in run_job\n    return await ensure_async()\n           ^^^^^^^^^^^^^^^^^^^^\n  File \"procrastinate/worker.py\", line 311, in ensure_async\n    task_result = await utils.sync_to_async(\n                  ^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"procrastinate/utils.py\", line 111, in sync_to_async\n    return await sync.sync_to_async(func, thread_sensitive=False)(*args, **kwargs)\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"asgiref/sync.py\", line 622, in __call__\n    ret = await asyncio.shield(exec_coro)\n          ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"concurrent/futures/thread.py\", line 58, in run\n    result = self.fn(*self.args, **self.kwargs)\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"asgiref/sync.py\", line 682, in thread_handler\n    return func(*args, **kwargs)\n           ^^^^^^^^^^^^^^^^^^^^^\n  File \"asgiref/sync.py\", line 604, in func\n    return context.run(run_child)\n           ^^^^^^^^^^^^^^^^^^^^^^\n  File \"asgiref/sync.py\", line 600, in run_child\n    return child()\n           ^^^^^^^\n  File \"procrastinate/worker.py\", line 309, in run_sync_task\n    return task(*job_args, **job.task_kwargs)\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"procrastinate/tasks.py\", line 156, in __call__\n    return self.func(*args, **kwargs)\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"shop/tasks.py\", line 1, in <lambda>\n    import sys, procrastinate, jobctl, logging\n            ^^^^^^^^^^\nKeyError: ''last''\n","at":1798708973568,"native":{}}', 6, NULL);
INSERT INTO jobctl_parked VALUES (3, NULL, NULL, NULL, '2026-12-31 09:22:53.617488+00');
INSERT INTO jobctl_traffic VALUES ('gone', 1, 1, 1, '2026-12-31 09:22:53.358225+00', '2026-12-31 09:22:53.528927+00');
INSERT INTO jobctl_traffic VALUES ('fail', 1, 1, 1, '2026-12-31 09:22:53.402365+00', '2026-12-31 09:22:53.554765+00');
INSERT INTO jobctl_traffic VALUES ('fail', 3, 1, 1, '2026-12-31 09:22:53.431119+00', '2026-12-31 09:22:53.594501+00');
ALTER TABLE ONLY jobctl_guard
    ADD CONSTRAINT jobctl_guard_pkey PRIMARY KEY (format);
ALTER TABLE ONLY jobctl_parked
    ADD CONSTRAINT jobctl_parked_pkey PRIMARY KEY (job_id);
ALTER TABLE ONLY jobctl_traffic
    ADD CONSTRAINT jobctl_traffic_pkey PRIMARY KEY (wire_name, version);
ALTER TABLE ONLY jobctl_parked
    ADD CONSTRAINT jobctl_parked_job_id_fkey FOREIGN KEY (job_id) REFERENCES procrastinate_jobs(id) ON DELETE CASCADE;
