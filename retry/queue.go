package retry

import (
	"container/list"
	"context"
	"sync"
	"time"
)

// priorityCount is the number of priorities that a waitQueue tells apart.
const priorityCount = 4

// A waitQueue holds blocked goroutines in order of priority, and then of arrival. Its owner's
// mutex guards it. The zero value is empty.
type waitQueue struct {
	lists  [priorityCount]list.List
	length int
	timer  *time.Timer // see schedule
}

// A waiter is one goroutine in a waitQueue.
type waiter struct {
	list     *list.List
	element  *list.Element // nil once it has left the queue
	released chan struct{}
	// request and admission are used only by a CircuitBreaker.
	request   *AcquireRequest
	admission Admission
}

// push adds a waiter. A lower priority is served first.
func (q *waitQueue) push(priority int) *waiter {
	w := &waiter{list: &q.lists[min(max(priority, 0), priorityCount-1)], released: make(chan struct{})}
	w.element = w.list.PushBack(w)
	q.length++
	return w
}

// front returns the oldest waiter of the first priority that has any. The queue must not be empty.
func (q *waitQueue) front() *waiter { return q.firstList().Front().Value.(*waiter) }

// back is front for the newest waiter.
func (q *waitQueue) back() *waiter { return q.firstList().Back().Value.(*waiter) }

func (q *waitQueue) firstList() *list.List {
	i := 0
	for q.lists[i].Len() == 0 {
		i++
	}
	return &q.lists[i]
}

func (q *waitQueue) listWaiters() (waiters []*waiter) {
	for i := range q.lists {
		for e := q.lists[i].Front(); e != nil; e = e.Next() {
			waiters = append(waiters, e.Value.(*waiter))
		}
	}
	return waiters
}

func (q *waitQueue) remove(w *waiter) {
	w.list.Remove(w.element)
	w.element = nil
	q.length--
	if q.length == 0 && q.timer != nil {
		q.timer.Stop()
	}
}

// release removes w and unblocks it.
func (q *waitQueue) release(w *waiter) {
	q.remove(w)
	close(w.released)
}

// await unlocks mu until w is released, timeout has passed or ctx has ended. It reports whether
// w was released. If not, w is still in its queue.
func (w *waiter) await(ctx context.Context, mu *sync.Mutex, timeout time.Duration) bool {
	mu.Unlock()
	select {
	case <-w.released:
	case <-time.After(timeout):
	case <-ctx.Done():
	}
	mu.Lock()
	return w.element == nil
}

// schedule calls dispatch with mu held after delay, unless the queue is empty by then. It replaces
// the previous delay, and must always be given the same mu and dispatch.
func (q *waitQueue) schedule(delay time.Duration, mu *sync.Mutex, dispatch func()) {
	if q.timer != nil {
		q.timer.Reset(delay)
		return
	}
	q.timer = time.AfterFunc(delay, func() {
		mu.Lock()
		defer mu.Unlock()
		dispatch()
	})
}
