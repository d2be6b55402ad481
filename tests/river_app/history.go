package main

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
)

// tell writes one line, as tests/histories/record.py does.
func tell(what, key, value string) {
	printing.Lock()
	defer printing.Unlock()
	out.Encode(map[string]any{"what": what, key: value, "by": os.Getpid()})
}

func playHistory(url, described string) {
	stopped, _ := signal.NotifyContext(ctx, syscall.SIGTERM)
	var handlers map[string]struct{ Steps, Failures int }
	must(0, json.Unmarshal([]byte(described), &handlers))
	workers := river.NewWorkers()
	for name, handler := range handlers {
		river.AddWorkerArgs(workers, stored{kind: name}, river.WorkFunc(func(_ context.Context, job *river.Job[stored]) error {
			tell("began", "name", name)
			for range handler.Steps {
				time.Sleep(50 * time.Millisecond)
			}
			tell("ended", "name", name)
			if job.Attempt <= handler.Failures {
				return errors.New("not yet")
			}
			return nil
		}))
	}
	id := strconv.Itoa(os.Getpid())
	client := must(river.NewClient(riverpgxv5.New(must(pgxpool.New(ctx, url))), &river.Config{
		ID:                id,
		Logger:            logger,
		Workers:           workers,
		Queues:            map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: 2}},
		FetchPollInterval: 200 * time.Millisecond,
		TestOnly:          true,
	}))
	must(0, client.Start(ctx))
	tell("up", "id", id)
	<-stopped.Done()
	must(0, client.Stop(ctx))
}
