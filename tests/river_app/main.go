// River's own client, for tests/harnesses/river.py.
//
//	serve              answers a line of JSON for each request on standard input
//	work URL SCHEMA    is a worker until SIGTERM, and prints each job that it has run
//	history URL JSON   is a worker of a drain history, with these handlers
package main

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"os"
	"os/signal"
	"strconv"
	"sync"
	"syscall"
	"time"

	"example.com/shop/jobs"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"
)

var (
	ctx    = context.Background()
	out    = json.NewEncoder(os.Stdout)
	logger = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError}))
)

type request struct {
	Op, URL, Schema, Name, Queue string
	Payloads                     []json.RawMessage
	Delay                        float64
	Unique                       bool
	MaxAttempts                  int `json:"max_attempts"`
	Version                      int
	ID                           int64
}

// stored is a job of any kind, as an older release of the application would enqueue it.
type stored struct {
	json.RawMessage
	kind string
}

func (s stored) Kind() string { return s.kind }

type recorded struct{}
type failing struct{}
type panicking struct{}
type hanging struct{}
type nightly struct{}

func (recorded) Kind() string  { return "runs.record" }
func (failing) Kind() string   { return "fail" }
func (panicking) Kind() string { return "panic" }
func (hanging) Kind() string   { return "hang" }
func (nightly) Kind() string   { return "nightly" }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func answer(pool *pgxpool.Pool, r request) (any, error) {
	driver := riverpgxv5.New(pool)
	client := must(river.NewClient(driver, &river.Config{Schema: r.Schema, Logger: logger}))
	switch r.Op {
	case "migrate":
		migrator := must(rivermigrate.New(driver, &rivermigrate.Config{Schema: r.Schema, Logger: logger}))
		_, err := migrator.Migrate(ctx, rivermigrate.DirectionUp, &rivermigrate.MigrateOpts{TargetVersion: r.Version})
		return nil, err
	case "retry":
		_, err := client.JobRetry(ctx, r.ID)
		return nil, err
	case "cancel":
		_, err := client.JobCancel(ctx, r.ID)
		return nil, err
	case "pause":
		return nil, client.QueuePause(ctx, r.Queue, nil)
	case "insert":
		opts := &river.InsertOpts{Queue: r.Queue, MaxAttempts: r.MaxAttempts}
		opts.UniqueOpts.ByQueue = r.Unique
		if r.Delay > 0 {
			opts.ScheduledAt = time.Now().Add(time.Duration(r.Delay * float64(time.Second)))
		}
		var many []river.InsertManyParams
		for _, payload := range r.Payloads {
			many = append(many, river.InsertManyParams{Args: stored{payload, r.Name}, InsertOpts: opts})
		}
		results, err := client.InsertMany(ctx, many)
		var ids []int64
		for _, each := range results {
			ids = append(ids, each.Job.ID)
		}
		return ids, err
	}
	return nil, errors.New("unknown request")
}

func serve() {
	pools := map[string]*pgxpool.Pool{}
	for in := json.NewDecoder(os.Stdin); ; {
		var r request
		if in.Decode(&r) != nil {
			return
		}
		if pools[r.URL] == nil {
			pools[r.URL] = must(pgxpool.New(ctx, r.URL))
		}
		if r.Op == "close" {
			pools[r.URL].Close()
			delete(pools, r.URL)
			out.Encode(map[string]any{"ok": nil})
		} else if result, err := answer(pools[r.URL], r); err != nil {
			out.Encode(map[string]any{"error": err.Error()})
		} else {
			out.Encode(map[string]any{"ok": result})
		}
	}
}

var printing sync.Mutex

// handle registers a worker that prints its job, with the arguments as `shown` gives them.
func handle[T river.JobArgs](workers *river.Workers, shown func(*river.Job[T]) (any, error)) {
	river.AddWorker(workers, river.WorkFunc(func(_ context.Context, job *river.Job[T]) error {
		task, err := shown(job)
		if err != nil {
			return err
		}
		printing.Lock()
		defer printing.Unlock()
		return out.Encode(map[string]any{"id": strconv.FormatInt(job.ID, 10), "task": task})
	}))
}

// handleOrder registers a worker for T, if that is the type which this release has for "order".
func handleOrder[T river.JobArgs](workers *river.Workers) {
	if _, isThis := jobs.ThisOrder.(T); isThis {
		handle(workers, func(job *river.Job[T]) (any, error) { return job.Args, nil })
	}
}

func work(url, schema string, isPeriodic bool) {
	stopped, _ := signal.NotifyContext(ctx, syscall.SIGTERM)
	workers := river.NewWorkers()
	handle(workers, func(job *river.Job[recorded]) (any, error) { return json.RawMessage(job.EncodedArgs), nil })
	handle(workers, func(job *river.Job[jobs.SendEmail]) (any, error) { return job.Args, nil })
	handle(workers, func(job *river.Job[jobs.Resize]) (any, error) { return job.Args, nil })
	handle(workers, func(*river.Job[nightly]) (any, error) { return nil, nil })
	handle(workers, func(*river.Job[failing]) (any, error) { return nil, errors.New("card 4242 was declined") })
	handle(workers, func(*river.Job[panicking]) (any, error) { panic("out of stock") })
	handle(workers, func(*river.Job[hanging]) (any, error) { <-stopped.Done(); return nil, nil })
	handle(workers, payOut)
	handleOrder[jobs.Order](workers)
	handleOrder[jobs.OrderWithOptional](workers)
	handleOrder[jobs.OrderWithRequired](workers)
	handleOrder[jobs.OrderRenamed](workers)
	handleOrder[jobs.OrderRetyped](workers)
	handleOrder[jobs.OrderOnlySlow](workers)
	handleOrder[jobs.OrderMoved](workers)
	if jobs.HasRefund {
		handle(workers, func(job *river.Job[jobs.Refund]) (any, error) { return job.Args, nil })
	}
	config := &river.Config{
		Schema:            schema,
		Logger:            logger,
		Workers:           workers,
		Queues:            map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: 50}},
		FetchCooldown:     5 * time.Millisecond,
		FetchPollInterval: 20 * time.Millisecond,
		TestOnly:          true, // the leader's services start at once
	}
	if isPeriodic {
		config.PeriodicJobs = append(config.PeriodicJobs, river.NewPeriodicJob(
			river.PeriodicInterval(24*time.Hour),
			func() (river.JobArgs, *river.InsertOpts) { return nightly{}, nil },
			&river.PeriodicJobOpts{RunOnStart: true},
		))
	}
	client := must(river.NewClient(riverpgxv5.New(must(pgxpool.New(ctx, url))), config))
	must(0, client.Start(ctx))
	<-stopped.Done()
	must(0, client.Stop(ctx))
}

func main() {
	switch os.Args[1] {
	case "serve":
		serve()
	case "history":
		playHistory(os.Args[2], os.Args[3])
	case "work":
		work(os.Args[2], os.Args[3], len(os.Args) > 4)
	}
}
